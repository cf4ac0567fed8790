//go:build cuda || xpu

package main

// fillUpdates stands in for an optimizer: each step sets every byte of the weights
// to its own number.
func fillUpdates(updates []byte) {
	for i := range updates {
		updates[i] = byte(i/size + 1)
	}
}
