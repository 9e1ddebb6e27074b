from programs import rank_faults
from support.launch import launch


def test_a_bad_id_on_one_rank_changes_nothing_on_any(need):
    need("cpu")
    done = launch(rank_faults.__file__)
    assert done.returncode == 0, done.stderr
