module github.com/offstage-go/offstage

go 1.26.0
