package hostmem

import (
	"os"
	"path/filepath"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// NodeOf returns the NUMA node of the PCI device at an address such as
// "0000:3b:00.0", or -1 if the kernel does not say.
func NodeOf(pciAddress string) int { return nodeIn("/sys/bus/pci/devices", pciAddress) }

func nodeIn(devices, pciAddress string) int {
	node, ok := readInt(os.DirFS(devices), filepath.Join(strings.ToLower(pciAddress), "numa_node"))
	if !ok {
		return -1
	}
	return int(node)
}

// Prefer asks that the untouched pages of mem come from a NUMA node while it has
// any. It does nothing for a negative node.
func Prefer(mem []byte, node int) error {
	const mpolPreferred = 1
	var mask [16]uint64
	if node < 0 || node >= 64*len(mask) {
		return nil
	}
	mask[node/64] = 1 << (node % 64)
	// The kernel reads one bit fewer than it is told.
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, Addr(mem), uintptr(len(mem)), mpolPreferred,
		uintptr(unsafe.Pointer(&mask)), uintptr(64*len(mask)+1), 0)
	if errno != 0 {
		return os.NewSyscallError("mbind", errno)
	}
	return nil
}
