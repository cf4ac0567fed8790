package catalog

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/offstage-go/offstage/internal/format"
	"github.com/offstage-go/offstage/internal/objects"
)

// Admit returns the key under which a step may be committed. Each commit in its
// way is read in full: an intact one refuses the step, and a damaged one is set
// aside and passed to onDamage, which may be nil.
func Admit(ctx context.Context, store objects.Store, step int64, replace bool, onDamage func(int64, error)) (format.Key, error) {
	l, err := List(ctx, store)
	if err != nil {
		return format.Key{}, err
	}
	for _, key := range slices.Backward(l.Live()) {
		if key.Step < step {
			break
		}
		if key.Step == step && replace {
			// A step of a newer format is not this release's to replace.
			if _, err := ReadRecord(ctx, store, key); err != nil && !errors.Is(err, format.ErrDamaged) && !errors.Is(err, ErrPruned) {
				return format.Key{}, err
			}
			break
		}
		switch found := Verify(ctx, store, key); {
		case found == nil && key.Step == step:
			return format.Key{}, fmt.Errorf("step %d %w in %s: ask to replace it, or save under another number", step, ErrExists, store.Location(""))
		case found == nil:
			return format.Key{}, fmt.Errorf("step %d is %w, %d: restore that one, or Rewind to an earlier step first", step, ErrBehind, key.Step)
		case errors.Is(found, format.ErrDamaged):
			if err := SetAside(ctx, store, key, found.Error()); err != nil {
				return format.Key{}, err
			}
			if onDamage != nil {
				onDamage(key.Step, found)
			}
		case !errors.Is(found, ErrPruned):
			return format.Key{}, found
		}
	}
	return l.next(step), nil
}

// Commit writes the manifest into a folder whose other files are durable, and then
// the record. After an error that matches [objects.ErrInDoubt] the folder must stay.
func Commit(ctx context.Context, store objects.Store, key format.Key, folder format.Folder, m *format.Manifest) error {
	manifest, err := m.Encode()
	if err != nil {
		return err
	}
	record, err := format.Record{
		Step: key.Step, Generation: key.Generation,
		Folder: folder.String(), ManifestCRC32C: format.Checksum(manifest),
	}.Encode()
	if err != nil {
		return err
	}
	if err := store.Put(ctx, path.Join(folder.String(), format.ManifestName), manifest); err != nil {
		return err
	}
	// Another program on the same root may have taken the folder for a leftover.
	// It removes the first index first.
	if _, err := store.Stat(ctx, path.Join(folder.String(), format.IndexName(0))); errors.Is(err, objects.ErrNotExist) {
		return fmt.Errorf("%s was removed before its commit: is another program saving to the same root?", store.Location(folder.String()))
	} else if err != nil {
		return err
	}
	err = store.PutNew(ctx, key.RecordName(), record)
	if errors.Is(err, objects.ErrExist) {
		return fmt.Errorf("step %d %w in %s: another program has just committed it, so give each its own root", key.Step, ErrExists, store.Location(""))
	}
	return err
}

// SetAside durably hides a commit from restore, save and retention. The reason is
// for people.
func SetAside(ctx context.Context, store objects.Store, key format.Key, reason string) error {
	return store.Put(ctx, key.AsideName(), []byte(reason+"\n"))
}

// Rewind sets aside the listing's commits after a step. The newest goes last, so
// that a crash midway does not change which step is restored.
func Rewind(ctx context.Context, store objects.Store, l *Listing, step int64) error {
	for _, key := range l.Live() {
		if key.Step > step {
			if err := SetAside(ctx, store, key, fmt.Sprintf("rewound to step %d", step)); err != nil {
				return err
			}
		}
	}
	return nil
}

// Discard removes a folder that no record names. Files that are not of the format
// stay, and then so does the folder.
func Discard(ctx context.Context, store objects.Store, folder string) error {
	if err := store.Remove(ctx, path.Join(folder, format.IndexName(0))); err != nil {
		return err
	}
	entries, err := store.List(ctx, folder)
	if err != nil {
		return err
	}
	own := slices.DeleteFunc(slices.Clone(entries), func(e objects.Entry) bool { return e.Folder || !format.IsStepFile(e.Name) })
	if len(own) == len(entries) {
		return store.RemoveAll(ctx, folder)
	}
	for _, e := range own {
		if err := store.Remove(ctx, path.Join(folder, e.Name)); err != nil {
			return err
		}
	}
	return nil
}
