package memtrack

import (
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// A Unit is the number of bytes that a table counts as one. The zero Unit picks
// one that suits the report's highest peak.
type Unit int64

// The units.
const (
	B   Unit = 1
	KiB Unit = 1 << 10
	MiB Unit = 1 << 20
	GiB Unit = 1 << 30
)

var unitNames = map[Unit]string{0: "auto", B: "B", KiB: "KiB", MiB: "MiB", GiB: "GiB"}

// ParseUnit reads a unit's name or "auto", in any case.
func ParseUnit(name string) (Unit, error) {
	for u, known := range unitNames {
		if strings.EqualFold(name, known) {
			return u, nil
		}
	}
	return 0, fmt.Errorf("memtrack: there is no unit %q: use B, KiB, MiB, GiB or auto", name)
}

// String returns the unit's name.
func (u Unit) String() string {
	if name, ok := unitNames[u]; ok {
		return name
	}
	return fmt.Sprintf("%d B", int64(u))
}

func (u Unit) format(bytes int64) string {
	if u == B || bytes == 0 {
		return strconv.FormatInt(bytes, 10)
	}
	return strconv.FormatFloat(float64(bytes)/float64(u), 'f', 2, 64)
}

// Unit returns u, or for the zero Unit the one that the tables would pick.
func (r *Report) Unit(u Unit) Unit {
	if u > 0 {
		return u
	}
	u = B
	for _, d := range r.Devices {
		for u < GiB && d.Peak.Total() >= 10*int64(u)*1024 {
			u *= 1024
		}
	}
	return u
}

// WriteDevices writes a table of each device's current and peak bytes.
func (r *Report) WriteDevices(w io.Writer, u Unit) error {
	u = r.Unit(u)
	rows := [][]string{usageHeader("device", u.String())}
	for _, d := range r.Devices {
		rows = append(rows, usageRow(d.Current, u, d.Device, "current"), usageRow(d.Peak, u, d.Device, "peak"))
	}
	return writeTable(w, rows, 2)
}

// WriteModules writes a table of each module's peak in each phase, and of what
// it left allocated. A positive depth hides the modules nested deeper than that.
func (r *Report) WriteModules(w io.Writer, u Unit, depth int) error {
	u = r.Unit(u)
	rows := [][]string{append(usageHeader("module (peak, "+u.String()+")", "phase", "device", "calls"), "net")}
	for _, m := range r.Modules {
		if depth <= 0 || strings.Count(m.Module, ".") < depth {
			row := usageRow(m.Peak, u, m.Module, string(m.Phase), m.Device, strconv.Itoa(m.Calls))
			rows = append(rows, append(row, u.format(m.After.Total()-m.Before.Total())))
		}
	}
	return writeTable(w, rows, 3)
}

// WriteOps writes a table of the top operations that grew memory most, or of all
// that changed it if top is not positive.
func (r *Report) WriteOps(w io.Writer, u Unit, top int) error {
	u = r.Unit(u)
	rows := [][]string{{"operation (" + u.String() + ")", "device", "calls", "net", "most in a call"}}
	for i, g := range r.Ops {
		if top <= 0 || i < top {
			rows = append(rows, []string{g.Op, g.Device, strconv.FormatInt(g.Calls, 10), u.format(g.Net), u.format(g.Most)})
		}
	}
	return writeTable(w, rows, 2)
}

func usageHeader(first ...string) []string {
	return slices.Concat(first, categoryNames[:], []string{"total"})
}

func usageRow(usage Usage, u Unit, row ...string) []string {
	for _, c := range Categories() {
		row = append(row, u.format(usage.Of(c)))
	}
	return append(row, u.format(usage.Total()))
}

// writeTable aligns the first columns, the names, to the left and the figures to
// the right, which text/tabwriter cannot mix. It makes a single Write, so that the
// tables of ranks which share a terminal do not interleave.
func writeTable(w io.Writer, rows [][]string, names int) error {
	widths := make([]int, len(rows[0]))
	for _, row := range rows {
		for i, cell := range row {
			if strings.ContainsFunc(cell, func(r rune) bool { return !unicode.IsGraphic(r) }) {
				row[i] = strconv.Quote(cell)
			}
			widths[i] = max(widths[i], utf8.RuneCountInString(row[i]))
		}
	}
	var text []byte
	for _, row := range rows {
		for i, cell := range row {
			if i > 0 {
				text = append(text, "  "...)
			}
			if i < names {
				text = fmt.Appendf(text, "%-*s", widths[i], cell)
			} else {
				text = fmt.Appendf(text, "%*s", widths[i], cell)
			}
		}
		text = append(text, '\n')
	}
	_, err := w.Write(text)
	return err
}
