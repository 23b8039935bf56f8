"""The README's first promise, with a real server, real kubelets and no flag."""

import pytest

from testbed.processes import run
from workload import nginx

pytestmark = pytest.mark.timeout(900)


def test_a_rollout_and_a_crash_of_nginx_refuse_no_connection(failures_under_kube_proxy):
    assert failures_under_kube_proxy["ConnectionRefusedError"] > 0
    try:
        assert nginx.failures_while_rolled_and_killed() == {}
    finally:
        run("kubectl", "delete", "deployment,service", "nginx")
