package launch_test

import (
	"fmt"
	"log"
	"log/slog"
	"os"

	"github.com/offstage-go/offstage/launch"
)

func Example() {
	job, err := launch.Detect()
	if err != nil {
		log.Fatal(err)
	}
	logger := slog.New(launch.NewHandler(slog.NewTextHandler(os.Stderr, nil), job))
	logger.Info("starting", "ranks", job.WorldSize) // rank 0 only
	logger.Warn("loss is not finite")               // any rank
}

// PALS reports no world size, so a program with an MPI binding can supply it.
func ExampleDetector() {
	env := map[string]string{"PALS_RANKID": "13", "PALS_LOCAL_RANKID": "1"}
	job, err := launch.Detector{
		Getenv:    func(name string) string { return env[name] },
		WorldSize: func() (int, error) { return 24, nil }, // MPI_Comm_size, say
	}.Detect()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(job)
	// Output: rank 13 of 24 (pals)
}
