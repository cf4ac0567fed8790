package launch_test

import (
	"io"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/offstage-go/offstage/launch"
)

func timelessHandler(w io.Writer, level slog.Level) slog.Handler {
	return slog.NewTextHandler(w, &slog.HandlerOptions{Level: level, ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}})
}

func TestHandler(t *testing.T) {
	for _, tc := range []struct {
		rank  int
		level slog.Level
		want  string
	}{
		{0, slog.LevelInfo, "level=INFO msg=i run=a\nlevel=WARN msg=w run=a\nlevel=ERROR msg=e run=a io.n=1\n"},
		{3, slog.LevelDebug, "level=WARN msg=w rank=3 run=a\nlevel=ERROR msg=e rank=3 run=a io.n=1\n"},
		{3, slog.LevelError, "level=ERROR msg=e rank=3 run=a io.n=1\n"},
	} {
		var out strings.Builder
		logger := slog.New(launch.NewHandler(timelessHandler(&out, tc.level), launch.Info{Rank: tc.rank})).With("run", "a")
		logger.Debug("d")
		logger.Info("i")
		logger.Warn("w")
		logger.WithGroup("io").Error("e", "n", 1)
		if diff := cmp.Diff(tc.want, out.String()); diff != "" {
			t.Errorf("rank %d at %v (-want +got):\n%s", tc.rank, tc.level, diff)
		}
	}
}

func TestHandlerDropsWhatWasNotAskedAbout(t *testing.T) {
	var out strings.Builder
	h := launch.NewHandler(timelessHandler(&out, slog.LevelDebug), launch.Info{Rank: 1})
	if err := h.Handle(t.Context(), slog.NewRecord(time.Time{}, slog.LevelInfo, "i", 0)); err != nil || out.Len() > 0 {
		t.Errorf("got %q, %v; want nothing", out.String(), err)
	}
}
