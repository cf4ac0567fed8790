module github.com/offstage-go/offstage

go 1.26.0

require (
	github.com/google/go-cmp v0.7.0
	go.uber.org/goleak v1.3.0
	golang.org/x/sys v0.51.0
)

require (
	github.com/NVIDIA/go-nvml v0.12.9-0
	github.com/dustin/go-humanize v1.1.0
	golang.org/x/sync v0.25.0
)
