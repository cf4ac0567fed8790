package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// release overrides the module's version: -ldflags "-X main.release=v1.0.0".
var release string

// version returns a line such as "v1.0.0 (go1.26.0 linux/amd64, tags cuda,xpu)".
func version() string {
	name, tags := release, "no tags"
	if info, ok := debug.ReadBuildInfo(); ok {
		if name == "" && info.Main.Version != "(devel)" {
			name = info.Main.Version
		}
		for _, s := range info.Settings {
			if s.Key == "-tags" && s.Value != "" {
				tags = "tags " + s.Value
			}
		}
	}
	if name == "" {
		name = "devel"
	}
	return fmt.Sprintf("%s (%s %s/%s, %s)", name, runtime.Version(), runtime.GOOS, runtime.GOARCH, tags)
}

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version and the build tags",
		Args:  operands(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			fmt.Fprintln(cmd.OutOrStdout(), "offstage", version())
			return nil
		},
	}
}
