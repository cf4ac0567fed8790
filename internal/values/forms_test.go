package values

import (
	"encoding/json"
	"math/big"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
)

// plainJSON marshals itself by encoding/json, which writes a generator as {}.
type plainJSON[T any] struct{ Field T }

func (p plainJSON[T]) MarshalJSON() ([]byte, error)     { return json.Marshal(p.Field) }
func (p *plainJSON[T]) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &p.Field) }

func TestMarshalerThatLosesHiddenStateIsRefused(t *testing.T) {
	for name, v := range map[string]any{
		"PCG":       plainJSON[*rand.PCG]{rand.NewPCG(1, 2)},
		"ChaCha8":   plainJSON[[]rand.ChaCha8]{[]rand.ChaCha8{*rand.NewChaCha8([32]byte{1})}},
		"Rand":      plainJSON[*rand.Rand]{rand.New(rand.NewPCG(1, 2))},
		"big.Float": big.NewFloat(0.1), // its text is read at another precision
		"nested":    plainJSON[*big.Float]{big.NewFloat(0.1)},
	} {
		if _, err := Encode(map[string]any{name: v}); err == nil || !strings.Contains(err.Error(), "does not bring back") {
			t.Errorf("%s: got %v, want a refusal", name, err)
		}
	}
	for _, v := range []any{
		plainJSON[time.Time]{time.Now()}, plainJSON[*big.Int]{big.NewInt(7)}, plainJSON[json.RawMessage]{[]byte("1")}, big.NewFloat(0.5),
	} {
		encode(t, v)
	}
}
