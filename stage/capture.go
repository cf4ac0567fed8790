package stage

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/internal/strided"
	"github.com/offstage-go/offstage/tensor"
)

// Views with a stride of 0 can describe any size in little memory.
const maxStateSize = 1 << 60

var errStateSize = errors.New("the size of the state overflows")

// A capture is a state as it was during one call: a schema, and where each of its
// tensors lies now. It keeps their buffers in place until release.
type capture struct {
	*schema
	places     []place // in the order of forms
	hostBytes  int64   // of the tensors that the cores copy
	owed       int64   // of those, the bytes that are still the caller's
	volatile   []int
	foreign    string // the name of a tensor in another runtime's memory, if hasForeign
	hasForeign bool
}

// A place is where a tensor's first element lies: in host, or else at addr.
type place struct {
	host       []byte
	addr, base uintptr
	strides    []int // in bytes; nil if packed in row-major order
	buf        *device.Buffer
	cloned     bool // host is the stager's own copy
}

var placePool sync.Pool // of *[]place, all zero

// schemaCache holds the schemas last used, newest first.
type schemaCache struct {
	mu     sync.Mutex
	recent []*schema
}

func (c *schemaCache) list() []*schema {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.recent
}

func (c *schemaCache) use(s *schema) {
	const keep = 4
	c.mu.Lock()
	defer c.mu.Unlock()
	recent := []*schema{s}
	for _, other := range c.recent {
		if other != s && len(recent) < keep {
			recent = append(recent, other)
		}
	}
	c.recent = recent
}

var errOtherSchema = errors.New("the tensors changed during the call")

// capture checks the tensors and notes where they lie. With onHost, it treats all
// memory that the host can address as the cores' to copy.
func (s *Stager) capture(tensors map[string]tensor.Tensor, how arrangement, onHost bool) (*capture, error) {
	for _, known := range s.schemas.list() {
		if known.arrangement != how || len(known.forms) != len(tensors) {
			continue
		}
		if c, err := s.locate(known, tensors, onHost); !errors.Is(err, errOtherSchema) {
			return c, err
		}
	}
	fresh, err := newSchema(tensors, how)
	if err != nil {
		return nil, err
	}
	return s.locate(fresh, tensors, onHost)
}

func (s *Stager) locate(known *schema, tensors map[string]tensor.Tensor, onHost bool) (*capture, error) {
	c := &capture{schema: known}
	if reused, ok := placePool.Get().(*[]place); ok {
		c.places = *reused
	}
	c.places = slices.Grow(c.places, len(known.forms))
	for i := range known.forms {
		f := &known.forms[i]
		t, ok := tensors[f.name]
		if !ok || !f.matches(&t) {
			return nil, errors.Join(errOtherSchema, c.release())
		}
		if err := c.add(s.dev, f.name, &t, onHost); err != nil {
			return nil, errors.Join(tensorError(f.name, err), c.release())
		}
	}
	s.schemas.use(known)
	return c, nil
}

func (c *capture) add(dev *device.Device, name string, t *tensor.Tensor, onHost bool) error {
	if err := t.Check(); err != nil {
		return err
	}
	p := place{host: t.Bytes(), buf: t.Buffer(), strides: byteStrides(t)}
	if buf := p.buf; buf != nil {
		if err := buf.Retain(); err != nil {
			return err
		}
		ours := dev.Same(buf.Device())
		if !ours || onHost || buf.Pinned() {
			p.host = buf.Bytes()
		}
		if p.host == nil && !ours && buf.Len() > 0 {
			return errors.Join(fmt.Errorf("it is on %s and the stager is for %s: use a stager for each device", buf.Device(), dev), buf.Release())
		}
		p.addr, p.base = buf.Addr(), buf.Base()
		if ours && buf.Foreign() {
			c.foreign, c.hasForeign = name, true
		}
	}
	if p.host != nil {
		c.hostBytes += int64(t.Size())
		c.owed = c.hostBytes
	}
	if t.IsVolatile() && t.Size() > 0 {
		c.volatile = append(c.volatile, len(c.places))
	}
	c.places = append(c.places, p)
	return nil
}

// byteStrides returns nil if the tensor is packed in row-major order.
func byteStrides(t *tensor.Tensor) []int {
	if t.Strides() == nil || t.Size() == 0 {
		return nil
	}
	elem := t.DType().Bits() / 8
	strides, packed := strided.RowMajor(t.Shape(), elem), true
	for i, n := range t.Shape() {
		if step := t.Strides()[i] * elem; n > 1 && step != strides[i] {
			strides[i], packed = step, false
		}
	}
	if packed {
		return nil
	}
	return strides
}

// release lets go of the tensors. An error is that of a Free which had to wait.
func (c *capture) release() error {
	var errs []error
	for i := range c.places {
		if buf := c.places[i].buf; buf != nil {
			if err := buf.Release(); err != nil {
				errs = append(errs, err)
			}
		}
	}
	clear(c.places)
	places := c.places[:0]
	c.places = nil
	placePool.Put(&places)
	return errors.Join(errs...)
}
