// Upstream's entry point links in every suite and cloud provider. This one runs the network suite alone.
package conformance

import (
	"flag"
	"testing"

	"github.com/onsi/ginkgo"
	"github.com/onsi/gomega"
	e2e "k8s.io/kubernetes/test/e2e/framework"
	_ "k8s.io/kubernetes/test/e2e/network"
)

func init() {
	e2e.RegisterCommonFlags(flag.CommandLine)
	e2e.RegisterClusterFlags(flag.CommandLine)
}

func TestNetwork(t *testing.T) {
	e2e.AfterReadingAllFlags(&e2e.TestContext)
	e2e.TestContext.IPFamily = "ipv4"
	gomega.RegisterFailHandler(e2e.Fail)
	ginkgo.RunSpecs(t, "network")
}
