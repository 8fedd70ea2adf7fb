from yarn_gpu.worker.logs.log import store_every_s


def test_storing_slows_as_an_attempt_ages_but_only_so_far():
    assert [store_every_s(2, age_s) for age_s in (0, 8, 16, 20, 86400)] == [2, 2, 4, 5, 5]
    assert store_every_s(10, 86400) == 10
