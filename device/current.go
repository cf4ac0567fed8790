package device

import "errors"

// Current opens the best device that is available: cuda, else xpu, else cpu.
func Current() (*Device, error) {
	for _, s := range strategies() {
		if _, err := s.devices(); err == nil {
			return open(s, 0)
		}
	}
	return nil, errors.New("device: none is available")
}
