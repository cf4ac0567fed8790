package main

import (
	"context"
	"log"
	"os"
)

func Example() {
	dir, err := os.MkdirTemp("", "minimal")
	if err == nil {
		err = os.Chdir(dir)
	}
	for run := 0; run < 2 && err == nil; run++ {
		err = train(context.Background())
	}
	if _ = os.RemoveAll(dir); err != nil {
		log.Fatal(err)
	}
	// Output:
	// step 10 weight 10
	// step 20 weight 20
}
