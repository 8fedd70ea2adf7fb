// Runs one shell line as a job, prints its output, and exits with 0 only if it succeeded.
//
// It reads YARN_GPU_ADDRESS, YARN_GPU_TOKEN and, unless the system trusts the scheduler's
// certificate, YARN_GPU_CERTIFICATE. The address may list several schedulers, separated by commas.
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
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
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
	var all schedulers
	for address := range strings.SplitSeq(os.Getenv("YARN_GPU_ADDRESS"), ",") {
		connection, err := connect(strings.TrimSpace(address), trust)
		if err != nil {
			return fmt.Errorf("YARN_GPU_ADDRESS: %w", err)
		}
		defer connection.Close()
		all.clients = append(all.clients, api.NewSchedulerServiceClient(connection))
	}
	ctx := metadata.AppendToOutgoingContext(context.Background(),
		"authorization", "Bearer "+os.Getenv("YARN_GPU_TOKEN"))

	// With no snapshot, the ranks start in an empty folder. The request id makes a retry safe.
	submission := &api.SubmitJobRequest{
		Spec:      &api.JobSpec{Name: "from-go", Command: &api.JobSpec_Shell{Shell: line}},
		RequestId: rand.Text(),
	}
	var job *api.Job
	if err := all.retrying(func(scheduler api.SchedulerServiceClient) error {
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
	if err := all.retrying(func(scheduler api.SchedulerServiceClient) error {
		return printLogs(ctx, scheduler, logs)
	}); err != nil {
		return err
	}
	if err := all.retrying(func(scheduler api.SchedulerServiceClient) error {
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

// connect sets short timeouts, which turn the silence of a frozen scheduler into UNAVAILABLE.
func connect(address string, trust *tls.Config) (*grpc.ClientConn, error) {
	soon := backoff.DefaultConfig
	soon.MaxDelay = time.Second
	return grpc.NewClient(address,
		grpc.WithTransportCredentials(credentials.NewTLS(trust)),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: soon, MinConnectTimeout: 3 * time.Second}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16<<20)))
}

// schedulers has a client for each address, and remembers which one answered last.
type schedulers struct {
	clients []api.SchedulerServiceClient
	active  int
}

// retrying waits out a restart, a takeover by a standby, and the limit on a user's calls.
func (all *schedulers) retrying(call func(api.SchedulerServiceClient) error) error {
	for tries := 0; ; tries++ {
		err := call(all.clients[all.active])
		delay := retryDelay(err)
		if status.Code(err) == codes.Unavailable {
			all.active, delay = (all.active+1)%len(all.clients), 500*time.Millisecond
		}
		if delay == 0 || tries == 120 {
			return err
		}
		time.Sleep(delay)
	}
}

func retryDelay(err error) time.Duration {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			return info.RetryDelay.AsDuration()
		}
	}
	return 0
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
