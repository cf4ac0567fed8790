package bench_test

import (
	"context"
	"fmt"
	"log"

	"github.com/offstage-go/offstage/bench"
	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/tensor"
)

func Example() {
	dev, err := device.Open("cpu")
	if err != nil {
		log.Fatal(err)
	}
	mine := bench.Workload{Name: "mine", Tensors: []bench.Tensor{
		{Name: "weight", DType: tensor.BF16, Shape: []int{256, 256}},
		{Name: "bias", DType: tensor.F32, Shape: []int{256}},
	}}
	report, err := bench.Run(context.Background(), dev, mine, bench.Options{Rows: []string{"limit", "snapshot"}})
	if err != nil {
		log.Fatal(err)
	}
	// report.Results["snapshot"].Ratios["limit"] is the share of the limit's speed.
	fmt.Println(report.Bytes, "bytes verified in", report.Verified)

	if err := dev.Close(); err != nil {
		log.Fatal(err)
	}
	// Output: 132096 bytes verified in [limit snapshot]
}
