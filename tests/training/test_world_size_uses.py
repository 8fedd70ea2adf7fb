import ast

import pytest

from yarn_gpu.training._world_size_uses import uses_in_tree


def kinds(source):
    uses = uses_in_tree(ast.parse(source), "train.py")
    return {kind for kind, place in uses._asdict().items() if place}


@pytest.mark.parametrize(
    "source",
    [
        "rate = 0.1 * trainer.world_size",
        "rate *= dist.get_world_size()",
        "n = int(os.environ['WORLD_SIZE']); steps = 32 // n",
        "rank, n = comm.Get_rank(), comm.Get_size(); rate = math.sqrt(n) * 0.1",
        "args.n = max(1, int(os.getenv('NNODES', 1))); m = args.n; batch = 64 / m",
        "n = accelerator.num_processes if many else 1; rate = n ** 0.5",
        "rate = self.trainer.num_nodes * 0.1",
        "steps = len(trainer.get_train_dataloader())",
        "own = DataLoader(data, sampler=DistributedSampler(data)); OneCycleLR(steps=len(own))",
    ],
)
def test_a_setting_that_is_scaled_by_the_world_size_is_found(source):
    assert kinds(source) == {"anywhere"}


@pytest.mark.parametrize(
    "source",
    [
        "print(f'{args.world_size} ranks', 'x' * 3); path = root / f'{world_size}'",
        "if int(os.environ.get('WORLD_SIZE', 1)) > 1: rate = 2 * 3",
        "sampler = DistributedSampler(data, num_replicas=world_size); n = len(data) * 2",
        "edges = graph.num_nodes * 2  # world_size * 2",
        "def validation_step(self, batch): return self.all_gather(batch)",
    ],
)
def test_to_print_compare_or_pass_on_the_world_size_does_not_count(source):
    assert kinds(source) == set()


def test_a_loss_or_a_global_batch_that_depends_on_the_ranks_is_told_apart():
    assert kinds("def training_step(self, b): return b * self.trainer.world_size") == {
        "anywhere",
        "in_loss",
    }
    assert kinds("def gather_logits(x): return torch.cat(dist.nn.all_gather(x))") == {"in_loss"}
    source = "n = 8 * run.world_size\nrun.batches(99, global_batch=n)"
    assert uses_in_tree(ast.parse(source), "a.py") == ("a.py, line 1", "", "a.py, line 2")
