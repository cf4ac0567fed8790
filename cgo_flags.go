//go:build cuda || xpu

package offstage

// The vendor packages import this one for its link flags. Before glibc 2.34,
// dlopen and the thread functions live outside libc.

// #cgo LDFLAGS: -ldl -lpthread
import "C"
