//go:build cuda && xpu

package main

import (
	"debug/elf"
	"os"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

// One binary with both tags must start on a host that has neither runtime.
func TestNeitherRuntime(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	binary, err := elf.Open(self)
	if err != nil {
		t.Fatal(err)
	}
	defer binary.Close() //nolint:errcheck // it is only read
	libraries, err := binary.ImportedLibraries()
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range libraries {
		for _, vendor := range []string{"libze", "libcuda", "libnv"} {
			if strings.HasPrefix(name, vendor) {
				t.Errorf("the command cannot start without %s", name)
			}
		}
	}
	testscript.Run(t, testscript.Params{Files: []string{"testdata/neither-runtime.txtar"}, Cmds: scriptCommands})
}
