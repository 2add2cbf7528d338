"""Faulty verifiers, which the tests must be able to tell from the real one."""

from unittest import mock

from forerun.speculation.tree import ROOT


def keeping_one_wrong_guess():
    """Where the target rejects every child of the root, this keeps the first child all the same."""

    def accepted_path(tree, sample):
        node = ROOT
        while node is not None:
            token = sample(node)
            if node == ROOT and len(tree) > 1 and tree.child(node, token) is None:
                token = tree.paths[1][0]
            yield node, token
            node = tree.child(node, token)

    return mock.patch("forerun.worker.verification.accepted_path", accepted_path)


def resampling_from_the_target():
    """The rejection rule's classic slip: after a rejection it samples the target, not what is left of it."""
    from forerun.speculation.rejection import sample_by_rejection

    def sample(target, proposal, key):
        first = proposal._replace(tokens=proposal.tokens[:1])
        token = sample_by_rejection(target, first, key)
        return token if token in first.tokens else sample_by_rejection(target, proposal._replace(tokens=[]), key + 1)

    return mock.patch("forerun.worker.verification.sample_by_rejection", sample)
