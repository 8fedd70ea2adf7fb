from yarn_gpu.worker.ranks.faults import rank_fault


def test_a_silent_open_mpi_victim_waits_for_the_rank_that_caused_its_exit():
    assert [rank_fault(0, "node", code, []).echo for code in (14, 1)] == [True, False]
