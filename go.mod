module github.com/offstage-go/offstage

go 1.26.0

require (
	github.com/google/go-cmp v0.7.0
	go.uber.org/goleak v1.3.0
	golang.org/x/sys v0.51.0
)

require golang.org/x/sync v0.25.0
