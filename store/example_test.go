package store_test

import (
	"context"
	"fmt"

	"github.com/offstage-go/offstage/store"
)

func ExampleOpen() {
	ctx := context.Background()
	fmt.Println(store.Open(ctx, "runs/gpt"))

	// This program does not import store/s3.
	_, err := store.Open(ctx, "s3://models/gpt")
	fmt.Println(err)
	// Output:
	// runs/gpt <nil>
	// store: this program was built without S3, which "s3://models/gpt" needs: add import _ "github.com/offstage-go/offstage/store/s3"
}
