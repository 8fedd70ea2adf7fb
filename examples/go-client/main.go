// Runs one shell line as a job, prints its output, and exits with 0 only if it succeeded.
//
// It reads YARN_GPU_ADDRESS, YARN_GPU_TOKEN and, unless the system trusts the scheduler's
// certificate, YARN_GPU_CERTIFICATE.
package main

//go:generate buf generate

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	api "example.com/yarn-gpu-client/gen/yarn_gpu/v1"
)

// The name in a scheduler's self-signed certificate, whichever host it runs on.
const pinnedName = "yarn-gpu.invalid"

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: yarn-gpu-client 'SHELL LINE'")
		os.Exit(2)
	}
	if err := run(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(line string) error {
	trust, err := tlsConfig(os.Getenv("YARN_GPU_CERTIFICATE"))
	if err != nil {
		return fmt.Errorf("YARN_GPU_CERTIFICATE: %w", err)
	}
	connection, err := grpc.NewClient(os.Getenv("YARN_GPU_ADDRESS"),
		grpc.WithTransportCredentials(credentials.NewTLS(trust)),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16<<20)))
	if err != nil {
		return fmt.Errorf("YARN_GPU_ADDRESS: %w", err)
	}
	defer connection.Close()
	scheduler := api.NewSchedulerServiceClient(connection)
	ctx := metadata.AppendToOutgoingContext(context.Background(),
		"authorization", "Bearer "+os.Getenv("YARN_GPU_TOKEN"))

	// With no snapshot, the ranks start in an empty folder. The request id makes a retry safe.
	submission := &api.SubmitJobRequest{
		Spec:      &api.JobSpec{Name: "from-go", Command: &api.JobSpec_Shell{Shell: line}},
		RequestId: rand.Text(),
	}
	var job *api.Job
	if err := retrying(func() error {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		reply, err := scheduler.SubmitJob(ctx, submission)
		job = reply.GetJob()
		return err
	}); err != nil {
		return err
	}
	id := job.Id
	fmt.Println(id)

	logs := &api.StreamLogsRequest{JobId: id, Follow: true}
	if err := retrying(func() error { return printLogs(ctx, scheduler, logs) }); err != nil {
		return err
	}
	if err := retrying(func() error {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		reply, err := scheduler.GetJob(ctx, &api.GetJobRequest{JobId: id})
		job = reply.GetJob()
		return err
	}); err != nil {
		return err
	}
	if job.State != api.JobState_JOB_STATE_SUCCEEDED {
		return fmt.Errorf("job %s: %s: %s", id, job.Reason, job.Message)
	}
	return nil
}

// printLogs returns when the job has ended. It keeps the cursor, so a retry repeats no line.
func printLogs(ctx context.Context, scheduler api.SchedulerServiceClient, request *api.StreamLogsRequest) error {
	stream, err := scheduler.StreamLogs(ctx, request)
	if err != nil {
		return err
	}
	for {
		batch, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		for _, line := range batch.Lines {
			fmt.Println(line.Text)
		}
		if batch.Cursor != "" {
			request.Cursor = batch.Cursor
		}
	}
}

// retrying waits out a restart of the scheduler.
func retrying(call func() error) error {
	err := call()
	for tries := 0; tries < 30 && status.Code(err) == codes.Unavailable; tries++ {
		time.Sleep(time.Second)
		err = call()
	}
	return err
}

func tlsConfig(path string) (*tls.Config, error) {
	if path == "" {
		return &tls.Config{}, nil
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	if !config.RootCAs.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%s has no PEM certificate", path)
	}
	block, _ := pem.Decode(text)
	first, err := x509.ParseCertificate(block.Bytes)
	if err == nil && slices.Contains(first.DNSNames, pinnedName) {
		config.ServerName = pinnedName
	}
	return config, nil
}
