package source

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The names that from_pretrained looks for.
const (
	Suffix    = ".safetensors"
	ModelFile = "model" + Suffix
	IndexFile = ModelFile + ".index.json"

	indexSuffix = Suffix + ".index.json"
	configFile  = "config.json"
	maxIndex    = 256 << 20
)

// readFolder picks the files of a folder that make up its model, and reads them.
func readFolder(ctx context.Context, d folder) (*fileSet, error) {
	names, err := d.list(ctx)
	if err != nil {
		return nil, err
	}
	var files, indexes []string
	for _, name := range names {
		switch {
		case strings.HasPrefix(name, "."): // such as the "._" twins that macOS adds
		case strings.HasSuffix(name, Suffix):
			files = append(files, name)
		case strings.HasSuffix(name, indexSuffix):
			indexes = append(indexes, name)
		}
	}
	if slices.Contains(indexes, IndexFile) {
		indexes = []string{IndexFile}
	}
	switch {
	case len(indexes) > 1:
		return nil, fmt.Errorf("%s has the indexes %q: name the one to read", d.location(""), indexes)
	case len(indexes) == 1:
		set, err := readIndexed(ctx, d, indexes[0])
		if single := strings.TrimSuffix(indexes[0], ".index.json"); err == nil && slices.Contains(files, single) && !slices.Contains(set.names, single) {
			return nil, fmt.Errorf("%s has both %s and %s, so one is stale: name the one to read", d.location(""), single, indexes[0])
		}
		return set, err
	case len(files) == 0:
		return nil, fmt.Errorf("%s has no %s file", d.location(""), Suffix)
	case slices.Contains(files, ModelFile) && slices.Contains(names, configFile):
		files = []string{ModelFile} // the others are variants or adapters
	}
	if missing := missingNumber(files); missing != "" {
		return nil, fmt.Errorf("%s is missing", d.location(missing))
	}
	return readFiles(ctx, d, files, true)
}

var numbered = regexp.MustCompile(`^(.*-)\d{5}-of-(\d{5})\.safetensors$`)

// missingNumber returns a file that the others' names promise. PyTorch's ranks
// write only the numbers for which they have something.
func missingNumber(files []string) string {
	checked := map[string]bool{}
	for _, name := range files {
		m := numbered.FindStringSubmatch(name)
		if m == nil || strings.HasPrefix(name, "shard-") || checked[m[1]+m[2]] {
			continue
		}
		checked[m[1]+m[2]] = true
		count, _ := strconv.Atoi(m[2]) // five digits
		for i := 1; i <= count; i++ {
			sibling := fmt.Sprintf("%s%05d-of-%s%s", m[1], i, m[2], Suffix)
			if _, ok := slices.BinarySearch(files, sibling); !ok {
				return sibling
			}
		}
	}
	return ""
}

// readIndexed reads the files that a Hugging Face index lists.
func readIndexed(ctx context.Context, d folder, index string) (*fileSet, error) {
	weights, err := readIndex(ctx, d, index)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", d.location(index), err)
	}
	var files []string
	for _, file := range weights {
		files = append(files, file)
	}
	slices.Sort(files)
	set, err := readFiles(ctx, d, slices.Compact(files), true)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s lists a file that is missing: %w", index, err)
	} else if err != nil {
		return nil, err
	}
	for i, h := range set.headers {
		for _, e := range h.Entries {
			if weights[e.Name] == set.names[i] {
				delete(weights, e.Name)
			}
		}
	}
	if len(weights) > 0 {
		name := slices.Min(slices.Collect(maps.Keys(weights)))
		return nil, fmt.Errorf("%s puts tensor %.200q in %s, which does not have it", d.location(index), name, weights[name])
	}
	return set, nil
}

// readIndex returns the file of each tensor.
func readIndex(ctx context.Context, d folder, name string) (map[string]string, error) {
	file, size, err := d.open(ctx, name)
	if err != nil {
		return nil, err
	}
	if size > maxIndex {
		return nil, fmt.Errorf("it has %d bytes, and the limit for an index is %d", size, maxIndex)
	}
	data := make([]byte, size)
	if err := file.ReadAt(ctx, data, 0); err != nil {
		return nil, err
	}
	if bytes.HasPrefix(data, []byte("version https://git-lfs")) {
		return nil, errors.New(`it is a Git LFS pointer: run "git lfs pull" to fetch it`)
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	if err := json.Unmarshal(data, &index); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			err = fmt.Errorf("line %d: %w", 1+bytes.Count(data[:syntax.Offset], []byte("\n")), err)
		}
		return nil, fmt.Errorf(`not a Hugging Face index, which is UTF-8 JSON with a "weight_map" from tensors to files: %w`, err)
	}
	if len(index.WeightMap) == 0 {
		return nil, errors.New(`not a Hugging Face index: its "weight_map" is missing or empty`)
	}
	for tensor, file := range index.WeightMap {
		clean := path.Clean(file)
		if !fs.ValidPath(clean) || clean == "." {
			return nil, fmt.Errorf("tensor %.200q is in %.200q, which is not a file inside the folder", tensor, file)
		}
		index.WeightMap[tensor] = clean
	}
	return index.WeightMap, nil
}
