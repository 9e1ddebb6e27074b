import support_rank_faults
from support_launch import launch


def test_a_bad_id_on_one_rank_changes_nothing_on_any(need):
    need("cpu")
    done = launch(support_rank_faults.__file__)
    assert done.returncode == 0, done.stderr
