import pytest

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.config.file import Config, Yarn
from yarn_gpu_scheduler.hadoop.delegation_tokens import check_token_privacy, exposes_tokens


def site(host="192.0.2.7", authentication="kerberos", policy="HTTP_ONLY"):
    settings = {
        "fs.defaultFS": f"hdfs://{host}:8020",
        "hadoop.security.authentication": authentication,
        "dfs.http.policy": policy,
    }
    return HadoopConf("/conf", settings)


def config(**yarn):
    return Config(state_dir="state", listen="0.0.0.0:7390", job_root="hdfs:///j", yarn=Yarn(**yarn))


def test_tokens_cross_a_network_in_plain_http_only_if_the_operator_allows_it():
    with pytest.raises(BadInputError, match="allow_plain_http"):
        check_token_privacy(site(), config())
    check_token_privacy(site(), config(allow_plain_http=True))


@pytest.mark.parametrize(
    "change", [{"host": "127.0.0.1"}, {"authentication": "simple"}, {"policy": "HTTP_AND_HTTPS"}]
)
def test_no_token_is_exposed_on_loopback_without_kerberos_or_over_https(change):
    assert not exposes_tokens(site(**change), config())
