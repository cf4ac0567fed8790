// Package offstage is the root of a library that checkpoints training state
// without stopping training, with the same code on NVIDIA GPUs, Intel GPUs and
// the CPU. It exports nothing. Programs use these packages:
//
//   - device opens this rank's device and owns its memory, streams and events.
//   - tensor describes the state to save, in device memory or Go slices.
//   - checkpoint saves that state durably, from one rank or many, and restores it.
//   - stage is the copy to and from the host alone, with no storage.
//   - launch says which rank this process is, and memtrack who holds memory.
//
// The build tag cuda adds NVIDIA GPUs and the tag xpu adds Intel GPUs. Both load
// the vendor's runtime when the program runs, so one binary starts anywhere.
// Without tags, nothing needs cgo.
package offstage
