package s3store

import (
	"bytes"
	"errors"
	"os"
	"sync/atomic"
	"testing"

	"github.com/offstage-go/offstage/checkpoint"
	"github.com/offstage-go/offstage/internal/objects"
	ot "github.com/offstage-go/offstage/internal/objects/objectstest"
	"github.com/offstage-go/offstage/internal/objects/s3test"
	"github.com/offstage-go/offstage/stage"
	"github.com/offstage-go/offstage/tensor"
)

// The real stager feeds a multipart upload, from its smallest budget and from the
// smallest that needs no buffers. The commit, whose reply is lost, then clears a
// killed run's upload.
func testCheckpoint(t *testing.T, r rig) {
	ctx, data := t.Context(), ot.Bytes(9*mib)
	state := func(data []byte) tensor.State {
		return tensor.State{Tensors: map[string]tensor.Tensor{"w": tensor.Of(data, len(data))}}
	}
	for budget, wantBuffers := range map[int]bool{2 * os.Getpagesize(): true, 16 * mib: false} {
		s := openRoot(t, r.server.Root())
		_, err := s.Create(ctx, "step-00000001-0123456789abcdef-0/rank-00000-00000.safetensors", objects.Outline{Body: 20 * mib, Chunk: page})
		ot.Must(t, err)
		var buffered atomic.Bool
		s.buffers.New = func() any {
			buffered.Store(true)
			return nil
		}

		ckpt, err := checkpoint.Open(ctx, "", checkpoint.Options{
			Store: objects.Seal(s), WorldSize: 1, Stage: stage.Options{Budget: int64(budget)},
		})
		ot.Must(t, err)
		var lost atomic.Bool
		r.proxy.Inject(func(req s3test.Request) s3test.Fault {
			if req.Conditional && !lost.Swap(true) {
				return s3test.LoseReply
			}
			return nil
		})
		_, err = ckpt.Save(ctx, 2, state(data))
		ot.Must(t, errors.Join(err, ckpt.Close()))
		if !lost.Load() {
			t.Error("the commit did not pass the proxy")
		}
		if buffered.Load() != wantBuffers {
			t.Errorf("with a budget of %d, the use of buffers is %v", budget, buffered.Load())
		}
		if left := r.server.Uploads(t, s.Location("")); left != nil {
			t.Errorf("uploads are left of %v", left)
		}

		ckpt, err = checkpoint.Open(ctx, "", checkpoint.Options{Store: objects.Seal(s), ReadOnly: true})
		ot.Must(t, err)
		got := make([]byte, len(data))
		_, err = ckpt.Restore(ctx, state(got))
		ot.Must(t, errors.Join(err, ckpt.Close()))
		if !bytes.Equal(got, data) {
			t.Errorf("with a budget of %d, the wrong bytes came back", budget)
		}
	}
}
