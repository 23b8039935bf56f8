import os
import resource

import pytest

from lab import Lab
from lab.network import V4, V6
from lab.proxy import IPVS, MODES, Mode
from support.waiting import require


def pytest_addoption(parser):
    parser.addoption("--backend", metavar="MODE", help="run the scenarios of every mode on this one alone")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--backend", None):
        items[:] = [item for item in items if "mode" in item.fixturenames and not item.get_closest_marker("modes")]


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "beyond(mode, reason, raises=AssertionError): the scenario needs what that backend says it cannot do"
    )
    config.addinivalue_line("markers", "modes(*modes): the test is about these modes alone")
    config.addinivalue_line("markers", "flags(*flags): for the proxy")


def pytest_generate_tests(metafunc):
    """A scenario that is beyond a backend still runs there, must fail, and is listed with the reason."""
    if "mode" not in metafunc.fixturenames:
        return
    chosen = metafunc.definition.get_closest_marker("modes")
    beyond = {marker.args[0]: marker for marker in metafunc.definition.iter_markers("beyond")}
    name = metafunc.config.getoption("--backend", None)
    cases = []
    for mode in chosen.args if chosen else [Mode(name)] if name else MODES:
        marks = [pytest.mark.ipvs] * (mode == IPVS)
        if limit := beyond.get(mode):
            raises = limit.kwargs.get("raises", AssertionError)
            marks.append(pytest.mark.xfail(reason=f"{mode} cannot: {limit.args[1]}", raises=raises, strict=True))
        cases.append(pytest.param(mode, id=str(mode), marks=marks))
    metafunc.parametrize("mode", cases)


@pytest.fixture(scope="session", autouse=True)
def _privileges():
    require(os.geteuid() == 0, "these tests make network namespaces, and so need root")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@pytest.fixture(params=[V4, V6], ids=["ipv4", "ipv6"])
def at(request):
    return request.param


@pytest.fixture
def lab():
    """For a test that leaves the node changed."""
    with Lab() as fresh:
        yield fresh


@pytest.fixture(scope="session")
def _running():
    proxies = {}
    yield proxies
    for proxy in proxies.values():
        proxy.lab.close()


@pytest.fixture
def proxy(request, mode, _running):
    """A running proxy that serves nothing. Tests share it, with its `lab`, because a start is slow in the guest."""
    flags = tuple(flag for marker in request.node.iter_markers("flags") for flag in marker.args)
    if flags:
        yield request.getfixturevalue("lab").proxy(mode, *flags).start()
        return
    if mode not in _running:
        _running[mode] = Lab().__enter__().proxy(mode).start()
    proxy, failures = _running[mode], request.session.testsfailed
    logged = len(proxy.log())
    yield proxy
    print(proxy.log()[logged:])
    if request.session.testsfailed > failures or proxy.process.poll() is not None:
        _running.pop(mode).lab.close()
    else:
        proxy.serve()
