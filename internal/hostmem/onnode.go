package hostmem

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// OnNode calls f on a thread whose new pages come from a NUMA node while it has
// any. It is Prefer for memory that a driver maps and touches in one call. With a
// negative node, or where the kernel refuses, f runs all the same.
func OnNode(node int, f func()) {
	var mask [16]uint64
	if node < 0 || node >= 64*len(mask) {
		f()
		return
	}
	mask[node/64] = 1 << (node % 64)
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // never unlocked, so the policy ends with the thread
		_, _, _ = unix.Syscall(unix.SYS_SET_MEMPOLICY, unix.MPOL_PREFERRED, uintptr(unsafe.Pointer(&mask)), uintptr(64*len(mask)+1))
		f()
	}()
	<-done
}
