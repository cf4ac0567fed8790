package device

import (
	"errors"
	"fmt"
	"os"

	"github.com/offstage-go/offstage/device/driver"
	"github.com/offstage-go/offstage/internal/hostmem"
)

// An AllocOption adjusts one allocation.
type AllocOption struct{ label string }

// Label says what the memory is for, to whoever tracks the device's memory.
func Label(label string) AllocOption { return AllocOption{label} }

// Alloc returns size bytes of device memory, with undefined contents.
func (d *Device) Alloc(size int, _ ...AllocOption) (*Buffer, error) {
	return d.newBuffer("allocating", size, func(c *core, b *block) error {
		addr, err := c.drv.Alloc(size)
		if err != nil {
			return err
		}
		b.setDevice(c, addr)
		b.free = func() error { return c.drv.Free(addr) }
		return nil
	})
}

// AllocHost returns size bytes of page-aligned host memory, pinned so that
// copies to and from the device are asynchronous and at full speed.
func (d *Device) AllocHost(size int, _ ...AllocOption) (*Buffer, error) {
	return d.newBuffer("allocating pinned memory", size, func(c *core, b *block) error {
		mem, err := c.drv.AllocHost(size)
		if err != nil {
			return err
		}
		b.setPinned(mem)
		b.free = func() error { return c.drv.FreeHost(mem) }
		return nil
	})
}

// Pin pins page-aligned memory that lies outside the Go heap, such as a mapped
// file. Free the buffer before unmapping it. The error matches
// errors.ErrUnsupported if the driver cannot pin what it did not allocate.
func (d *Device) Pin(mem []byte, _ ...AllocOption) (*Buffer, error) {
	return d.newBuffer("pinning", len(mem), func(c *core, b *block) error {
		pinner, ok := c.drv.(driver.Pinner)
		if !ok {
			return errors.ErrUnsupported
		}
		if hostmem.Addr(mem)%uintptr(os.Getpagesize()) != 0 {
			return errors.New("the memory does not start on a page")
		}
		if err := pinner.Pin(mem); err != nil {
			return err
		}
		b.setPinned(mem)
		b.free = func() error { return pinner.Unpin(mem) }
		return nil
	})
}

// Wrap returns a buffer for size bytes of this device's memory that another
// runtime owns. The range lies within one of its allocations, and must outlive
// all use of the buffer. The buffer need not be freed.
func (d *Device) Wrap(addr uintptr, size int) (*Buffer, error) {
	b := newBlock(d, size)
	b.foreign = true
	err := d.do("wrapping memory", func(c *core) error {
		wrapper, ok := c.drv.(driver.Wrapper)
		switch {
		case !ok:
			return errors.ErrUnsupported
		case size == 0:
			return nil
		case addr == 0 || size < 0 || addr+uintptr(size) < addr:
			return fmt.Errorf("%d bytes at %#x is not a range of memory", size, addr)
		}
		if err := wrapper.CheckMemory(addr, size); err != nil {
			return err
		}
		b.setDevice(c, addr)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return &b.whole, nil
}

func newBlock(d *Device, size int) *block {
	b := &block{dev: d, free: func() error { return nil }}
	b.whole = Buffer{block: b, size: size}
	return b
}

// newBuffer returns a buffer that the device owns, whose memory comes from fill
// unless it is empty.
func (d *Device) newBuffer(op string, size int, fill func(*core, *block) error) (*Buffer, error) {
	b := newBlock(d, size)
	err := d.do(op, func(c *core) error {
		if size < 0 {
			return fmt.Errorf("the size %d is negative", size)
		}
		if size > 0 {
			if err := fill(c, b); err != nil {
				return fmt.Errorf("%d bytes: %w", size, err)
			}
		}
		add(c, c.blocks, b)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return &b.whole, nil
}

func (b *block) setDevice(c *core, addr uintptr) {
	b.whole.addr, b.base = addr, addr
	if mapper, ok := c.drv.(driver.HostMapper); ok {
		b.host = mapper.HostBytes(addr, b.whole.size)
	}
}

func (b *block) setPinned(mem []byte) {
	b.whole.addr, b.base, b.host, b.pinned = hostmem.Addr(mem), hostmem.Addr(mem), mem, true
}
