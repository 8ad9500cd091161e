"""What the scripts of the fast-forward's tests begin with. On a 1 GiB card, `TOO_LONG` tokens do not fit."""

SETUP = """
    import collections, itertools, os, random, time, torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 1024), nn.GELU(), nn.Linear(1024, 32)).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    TOO_LONG = 200_000

    def step(tokens=16):
        tokens = torch.ones(tokens, dtype=torch.long) if isinstance(tokens, int) else tokens
        model(tokens.cuda()).mean().backward()
        optimizer.step()

    def ones(*shape):
        return torch.ones(shape, dtype=torch.long)

    def padded(rows):
        return nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
"""
