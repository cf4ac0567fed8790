package main

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/offstage-go/offstage/internal/source"
)

const sourceHelp = `SOURCE is a safetensors file, a Hugging Face folder, a folder of PyTorch's sharded
safetensors, a step's folder, or a root. It is a path, or s3://bucket/prefix.`

// A number is the value of a flag that counts from 0. It is -1 until it is set.
// Unlike pflag's own integers it reads "00000100", as in a folder's name, as 100.
type number int64

func numberFlag(cmd *cobra.Command, name, usage string) *number {
	n := number(-1)
	cmd.Flags().Var(&n, name, usage)
	return &n
}

func (n *number) Type() string { return "N" }

func (n *number) String() string {
	if *n < 0 {
		return ""
	}
	return strconv.FormatInt(int64(*n), 10)
}

func (n *number) Set(text string) error {
	parsed, err := strconv.ParseUint(text, 10, 63)
	if err != nil {
		return errors.New("want a whole number, 0 or more")
	}
	*n = number(parsed)
	return nil
}

// stepFlag adds --step, for openSource.
func stepFlag(cmd *cobra.Command) *number {
	return numberFlag(cmd, "step", "the step of a root to read (default the newest)")
}

func openSource(cmd *cobra.Command, location string, step *number) (*source.Source, error) {
	return source.Open(cmd.Context(), location, int64(*step))
}

// withRanks returns the source's shared contents with one rank's own among them:
// those of the given rank, or else of the only one. With several to choose from,
// it returns them all separately, or nil if none has anything of its own.
func withRanks(ctx context.Context, src *source.Source, rank *number) (source.Contents, []source.Contents, error) {
	if *rank < 0 && src.WorldSize != 1 {
		ranks, err := src.Ranks(ctx)
		if !anyOwn(ranks) {
			ranks = nil
		}
		return src.Contents, ranks, err
	}
	own, err := src.Own(ctx, int(max(*rank, 0)))
	all := source.Contents{Tensors: slices.Concat(own.Tensors, src.Tensors), Values: map[string]json.RawMessage{}}
	slices.SortStableFunc(all.Tensors, func(a, b source.Tensor) int { return strings.Compare(a.Name, b.Name) })
	all.Tensors = slices.CompactFunc(all.Tensors, func(a, b source.Tensor) bool { return a.Name == b.Name })
	maps.Copy(all.Values, src.Values)
	maps.Copy(all.Values, own.Values)
	return all, nil, err
}

func anyOwn(ranks []source.Contents) bool {
	return slices.ContainsFunc(ranks, func(c source.Contents) bool { return len(c.Tensors)+len(c.Values) > 0 })
}

// summary gives a line such as "3 tensors, 1.5 MiB".
func summary(tensors []source.Tensor) string {
	return plural(len(tensors), "tensor") + ", " + formatBytes(source.Size(tensors))
}
