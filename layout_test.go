package offstage_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/offstage-go/offstage"

// dependencies returns the packages outside the standard library that a program
// links by importing pkg, under both tags.
func dependencies(t *testing.T, pkg string) []string {
	t.Helper()
	list := exec.Command("go", "list", "-tags", "cuda,xpu", "-deps", "-f", "{{if not .Standard}}{{.ImportPath}}{{end}}", pkg)
	list.Env = append(list.Environ(), "CGO_ENABLED=1")
	out, err := list.Output()
	if err != nil {
		t.Fatalf("%v: %v", list, err)
	}
	return strings.Fields(string(out))
}

func TestImportsPointUp(t *testing.T) {
	order := []string{"launch", "cpu", "cuda", "levelzero", "device/driver", "device", "tensor", "memtrack", "stage", "store", "checkpoint", "bench"}
	for i, pkg := range order {
		for _, dep := range dependencies(t, "./"+pkg) {
			if slices.Index(order, strings.TrimPrefix(dep, module+"/")) > i {
				t.Errorf("%s imports %s", pkg, dep)
			}
		}
	}
}

func TestTheCoreLinksLittle(t *testing.T) {
	for _, pkg := range []string{"./checkpoint", "./memtrack"} {
		for _, dep := range dependencies(t, pkg) {
			if !strings.HasPrefix(dep, module) && !strings.HasPrefix(dep, "golang.org/x/sys/") && !strings.HasPrefix(dep, "golang.org/x/sync/") {
				t.Errorf("%s links %s", pkg, dep)
			}
		}
	}
}
