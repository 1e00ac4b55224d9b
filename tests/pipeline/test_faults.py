from contextlib import closing

from drill import Drill


def test_a_few_faults_end_with_the_weights_of_an_undisturbed_run(tmp_path, capsys):
    with closing(Drill(tmp_path, seed=0)) as drill:
        drill.run(["kill_driver", "kill_during_save", "truncate", "kill_prefect"])
    assert "the weights are bit-identical" in capsys.readouterr().out
