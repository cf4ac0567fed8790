package fsstore

import (
	"path/filepath"
	"testing"

	"github.com/offstage-go/offstage/internal/objects"
	ot "github.com/offstage-go/offstage/internal/objects/objectstest"
)

func newStore(t testing.TB) *Store {
	s, err := New(filepath.Join(t.TempDir(), "runs", "root"))
	ot.Must(t, err)
	return s
}

func TestConformance(t *testing.T) {
	ot.Run(t, func(t *testing.T) objects.Store { return newStore(t) })
}
