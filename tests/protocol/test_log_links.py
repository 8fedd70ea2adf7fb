from yarn_gpu.protocol.node_names import WEB_SCHEME_VARIABLE, container_log_url


def test_a_link_to_a_containers_log_has_the_sites_scheme(monkeypatch):
    monkeypatch.setenv("USER", "user1")
    rest = "://node-1:8044/node/containerlogs/container_1/user1"
    assert container_log_url("node-1:8044", "container_1") == f"http{rest}"
    monkeypatch.setenv(WEB_SCHEME_VARIABLE, "https")
    assert container_log_url("node-1:8044", "container_1") == f"https{rest}"
