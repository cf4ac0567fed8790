# GOTESTFLAGS reaches go test, as in: make test GOTESTFLAGS=-race
GO ?= go

.PHONY: test deps lint

test:
	GO=$(GO) scripts/test.sh $(GOTESTFLAGS)

deps:
	scripts/deps.sh

lint:
	GO=$(GO) scripts/lint.sh
