import torch


class Container(torch.nn.Module):
    def __len__(self):
        return len(self._modules)


def mount(root, name, layer):
    """Puts a layer under a dotted name, in bare containers. Returns its parent."""
    *parents, leaf = name.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, Container())
        root = getattr(root, parent)
    root.add_module(leaf, layer)
    return root
