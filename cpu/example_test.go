package cpu_test

import (
	"fmt"
	"log"

	"github.com/offstage-go/offstage/cpu"
)

func Example() {
	src, dst := make([]byte, 5), make([]byte, 5)
	var compute, copier cpu.Stream
	var produced cpu.Event

	compute.Run(func() { copy(src, "hello") })
	compute.Record(&produced)
	copier.Wait(&produced)
	if err := copier.Copy(cpu.Copy{Dst: dst, Src: src}); err != nil {
		log.Fatal(err)
	}
	copier.Synchronize()
	fmt.Println(string(dst))
	// Output: hello
}
