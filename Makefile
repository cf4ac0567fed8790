# GOTESTFLAGS reaches go test, as in: make test GOTESTFLAGS=-race
GO ?= go

.PHONY: test deps lint api gpu-bundle dist

test:
	GO=$(GO) scripts/test.sh $(GOTESTFLAGS)

deps:
	scripts/deps.sh

lint:
	GO=$(GO) scripts/lint.sh

gpu-bundle:
	GO=$(GO) scripts/gpu-bundle.sh

api:
	GO=$(GO) scripts/api.sh

dist:
	GO=$(GO) scripts/dist.sh
