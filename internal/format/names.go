// Package format is the stored form of one step, as docs/format.md specifies it:
// the names, the commit record, the manifest and the ranks' indexes, a [Writer]
// for one rank's files, and [Step], a reader that verifies every byte it returns.
package format

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"
)

// Version is the format version that this package writes, and the newest that it
// reads.
const Version = 1

// Limits of the format. A writer refuses to pass them, and a reader checks each
// before it allocates.
const (
	MaxRecord   = 64 << 10  // bytes of a commit record
	MaxManifest = 512 << 20 // bytes of a manifest
	MaxIndex    = 1 << 30   // bytes of a rank's index
	MaxTensors  = 1 << 24   // tensors in a step, pieces in an index, and cells in a tiling
	MaxRanks    = 1 << 20

	minBlock = 4 << 10
	maxBlock = 16 << 20
)

// BlockSize is the number of bytes that this package writes one checksum for.
const BlockSize = 256 << 10

// ManifestName is the manifest's name within a step's folder.
const ManifestName = "manifest.json"

// IndexName returns the name of a rank's index within a step's folder.
func IndexName(rank int) string { return fmt.Sprintf("rank-%05d.index", rank) }

// FileName returns the name of one of a rank's safetensors files.
func FileName(rank, file int) string { return fmt.Sprintf("rank-%05d-%05d.safetensors", rank, file) }

// IsStepFile reports whether a step's folder can hold a file of this name.
func IsStepFile(name string) bool {
	f := fields(name)
	switch len(f) {
	case 3:
		return name == IndexName(int(number(f[1])))
	case 4:
		return name == FileName(int(number(f[1])), int(number(f[2])))
	}
	return name == ManifestName
}

// HeaderName returns a tensor's name in a safetensors header. A rank's own tensor
// gets a prefix, or other readers would take the ranks' tensors for copies of one.
func HeaderName(name string, rank int, perRank bool) string {
	if perRank {
		return fmt.Sprintf("__rank_%d__.%s", rank, name)
	}
	return name
}

// A Folder names one try at saving a step.
type Folder struct {
	Step    int64
	Attempt string // 16 hexadecimal digits, drawn once for each start of a job
	Save    int64  // counts the attempt's saves from 0
}

// String returns the folder's name within the root.
func (f Folder) String() string { return fmt.Sprintf("step-%08d-%s-%d", f.Step, f.Attempt, f.Save) }

// ParseFolder is the reverse of [Folder.String].
func ParseFolder(name string) (Folder, bool) {
	f := fields(name)
	if len(f) != 4 || !IsAttempt(f[2]) {
		return Folder{}, false
	}
	folder := Folder{number(f[1]), f[2], number(f[3])}
	return folder, folder.String() == name
}

// NewAttempt returns a random [Folder.Attempt].
func NewAttempt() string {
	var id [8]byte
	rand.Read(id[:])
	return hex.EncodeToString(id[:])
}

// IsAttempt reports whether s has the form of [Folder.Attempt].
func IsAttempt(s string) bool { return len(s) == 16 && strings.Trim(s, "0123456789abcdef") == "" }

// A Key names one commit. Saving a step again commits its next generation.
type Key struct{ Step, Generation int64 }

// RecordName returns the name of the commit record within the root.
func (k Key) RecordName() string { return fmt.Sprintf("step-%08d.%d.commit", k.Step, k.Generation) }

// AsideName returns the name of the file that sets the commit aside.
func (k Key) AsideName() string { return fmt.Sprintf("step-%08d.%d.aside", k.Step, k.Generation) }

// ParseKey is the reverse of [Key.RecordName] and [Key.AsideName].
func ParseKey(name string) (k Key, aside, ok bool) {
	f := fields(name)
	if len(f) != 4 {
		return Key{}, false, false
	}
	k = Key{number(f[1]), number(f[2])}
	aside = name == k.AsideName()
	return k, aside, aside || name == k.RecordName()
}

func fields(name string) []string {
	return strings.FieldsFunc(name, func(r rune) bool { return r == '-' || r == '.' })
}

// number returns 0 for what is not a number. Callers spell the name again from
// its numbers, and so accept only the one spelling that this package writes.
func number(s string) int64 {
	n, _ := strconv.ParseInt(s, 10, 64)
	return n
}
