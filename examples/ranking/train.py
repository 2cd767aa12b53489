"""Trains a ranking model with TorchRec, and prints its AUC. Every size comes from `etl export torchrec`."""

import argparse
import sys

import torch
from torch import nn
from torchmetrics.functional.classification import binary_auroc
from torchrec import EmbeddingBagCollection
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM
from torchrec.modules.crossnet import CrossNet
from torchrec.modules.mlp import MLP

from etlcli.loader import Loader


def width_of(bags):
    return sum(table.embedding_dim * len(table.feature_names) for table in bags.embedding_bag_configs())


def dlrm(export, bags, dense):
    return DLRM(bags, dense, [64, bags.embedding_bag_configs()[0].embedding_dim], [128, 64, 1])


class DeepFm(SimpleDeepFMNN):
    def __init__(self, export, bags, dense):
        super().__init__(dense, bags, hidden_layer_size=64, deep_fm_dimension=32)

    def forward(self, dense, sparse):
        return super().forward(dense, sparse).logit(1e-6)  # TorchRec's ends in a sigmoid.


class Dcn(nn.Module):
    """DCN V2, with the cross network and the deep one side by side."""

    def __init__(self, export, bags, dense):
        super().__init__()
        width = width_of(bags) + dense
        self.bags, self.cross, self.deep = bags, CrossNet(width, 2), MLP(width, [128, 64])
        self.head = nn.Linear(width + 64, 1)

    def forward(self, dense, sparse):
        features = torch.cat([dense, self.bags(sparse).values()], 1)
        return self.head(torch.cat([self.cross(features), self.deep(features)], 1))


class WideAndDeep(nn.Module):
    def __init__(self, export, bags, dense):
        super().__init__()
        self.bags, self.wide = bags, EmbeddingBagCollection(export.tables(embedding_dim=1, init_fn=nn.init.zeros_))
        self.deep = nn.Sequential(MLP(width_of(bags) + dense, [128, 64]), nn.Linear(64, 1))

    def forward(self, dense, sparse):
        deep = self.deep(torch.cat([dense, self.bags(sparse).values()], 1))
        return deep + self.wide(sparse).values().sum(1, keepdim=True)


MODELS = {"dlrm": dlrm, "dcn": Dcn, "deepfm": DeepFm, "wide-and-deep": WideAndDeep}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    for folder in ("export", "train", "valid"):
        parser.add_argument(folder)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.path.insert(0, options.export)
    import etl_torchrec as export

    torch.manual_seed(options.seed)
    bags = EmbeddingBagCollection(export.tables())
    model = MODELS[options.model](export, bags, export.SETTINGS["dense_in_features"])
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    train = Loader(options.train, options.batch_size, framework="torchrec", shuffle=True, seed=options.seed)
    for _ in range(options.epochs):
        for batch in train:
            logits = model(batch.dense_features, batch.sparse_features)[:, 0]
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, batch.labels.float()).backward()
            optimizer.step()
    with torch.no_grad():
        batches = Loader(options.valid, 8192, framework="torchrec")
        scored = [(model(x.dense_features, x.sparse_features)[:, 0], x.labels) for x in batches]
    scores, labels = map(torch.cat, zip(*scored, strict=True))
    print(f"{options.model}: AUC {binary_auroc(scores.sigmoid(), labels.long()):.4f}")


if __name__ == "__main__":
    main()
