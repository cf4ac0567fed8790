package s3_test

import (
	"context"
	"fmt"
	"log"

	"github.com/aws/aws-sdk-go-v2/config"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/offstage-go/offstage/store/s3"
)

// This needs a bucket, so it is compiled and not run.
func ExampleOpen() {
	ctx := context.Background()
	cfg, err := config.LoadDefaultConfig(ctx, config.WithSharedConfigProfile("training"))
	if err != nil {
		log.Fatal(err)
	}
	bucket, err := s3.Open(ctx, "s3://models/gpt", s3.Options{Client: sdk.NewFromConfig(cfg)})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(bucket)
}

func ExampleOpen_badRoot() {
	_, err := s3.Open(context.Background(), "s3:/models/gpt", s3.Options{})
	fmt.Println(err)
	// Output: store: "s3:/models/gpt" is not of the form s3://bucket/prefix
}
