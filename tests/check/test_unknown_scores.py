"""Tests that a script makes of a loss or a score, which a rehearsal does not compute."""

import pytest
from small_loops import SETUP

SCORES = """
    import numpy as np

    def score():
        return model(ones(4).cuda()).mean().item()

    def scores():
        return model(ones(64).cuda()).mean(1).tolist()

    def epoch_of_training(epoch):
        for _ in range(100):
            step(TOO_LONG if epoch == 90 else 16)
"""
SELECTIONS = {
    "a comprehension": "kept = [at for at, each in enumerate(found) if each > 0.9]",
    "filter": "kept = list(filter(lambda each: not each < 0.9, found))",
    "a loop": "kept, least = [], 0.9\nfor each in found:\n    if each > least:\n        kept.append(each)",
    "a guard": "kept = []\nfor each in found:\n    if each < 0.9:\n        continue\n    kept.append(each)",
    "a count": "kept = range((np.array(found) > 0.9).sum())",
    "a function": "def is_sure(each):\n    return each > 0.9\nkept = [each for each in found if is_sure(each)]",
    "a match": "guesses = model(ones(64).cuda()).argmax(1).cpu()\nkept = ones(64)[guesses == ones(64)]",
    "a mismatch": "guesses = model(ones(64).cuda())[:, :2].argmax(1).cpu().numpy()\nkept, = np.where(guesses != 1)",
}
EARLY_STOPS = {
    "an object that is called": """
        class Stopper:
            best, bad, has_stopped = None, 0, False
            def __call__(self, loss):
                if self.best is None:
                    self.best = loss
                elif loss >= self.best:
                    self.bad += 1
                    self.has_stopped = self.bad > 2
                else:
                    self.best, self.bad = loss, 0
        stopper, epoch = Stopper(), 0
        while not stopper.has_stopped:
            epoch_of_training(epoch := epoch + 1)
            stopper(model(ones(4).cuda()).mean().item())
    """,
    "a function that compares": """
        class Run:
            best, wait, is_over = 1e9, 0, False
            def end_epoch(self, loss):
                if np.less(loss, self.best):
                    self.best, self.wait = loss, 0
                else:
                    self.wait += 1
                self.is_over = self.wait > 2
        run = Run()
        for epoch in range(100):
            epoch_of_training(epoch)
            run.end_epoch(score())
            if run.is_over:
                break
    """,
    "a term of a while": """
        best, bad, epoch = 1e9, 0, 0
        while bad < 5 and epoch < 100:
            epoch_of_training(epoch)
            loss = score(); epoch += 1
            has_improved, best = loss < best, min(loss, best)
            bad = 0 if has_improved else bad + 1
    """,
    "a break in a while": """
        epoch = 0
        while True:
            epoch_of_training(epoch := epoch + 1)
            if score() < 0.6:
                break
            if epoch == 100:
                break
    """,
    "a flag that ends a while": """
        epoch, is_solved = 0, False
        while not is_solved:
            epoch_of_training(epoch := epoch + 1)
            if score() > 195:
                is_solved = True
    """,
    "an exception": """
        best, bad = 1e9, 0
        def look(loss):
            global best, bad
            bad, best = 0 if loss < best else bad + 1, min(loss, best)
            if bad > 3:
                raise SystemExit
        for epoch in range(100):
            epoch_of_training(epoch)
            look(score())
    """,
    "an exit at a target": """
        def look(loss):
            if loss < 0.6:
                raise SystemExit
        for epoch in range(100):
            epoch_of_training(epoch)
            look(score())
    """,
    "a rate that falls on a plateau": """
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        for epoch in range(100):
            epoch_of_training(epoch)
            scheduler.step(score())
            if optimizer.param_groups[0]["lr"] < 1e-6:
                break
    """,
    "a flag that a library would test": """
        control = type("Control", (), {})()
        for epoch in range(100):
            epoch_of_training(epoch)
            control.should_training_stop = score() < 0.6
            assert not getattr(control, "should_training_stop")
    """,
}
GROWING = """
    length = 16
    for number in range(100_000):
        step(length)
        if number % 1000 == 999:
            accuracy = score()
            {}
"""
FLAGS = {
    "a flag": "is_good = accuracy > 0.9; length *= 2 if is_good else 1",
    "a flag of NumPy's": "is_bad = np.mean([accuracy]) < 0.9; length *= 1 if is_bad else 2; is_bad.all()",
    "a truth value that is counted": "length *= 1 + (accuracy > 0.9)",
    "a result": "length *= 2 if is_above(accuracy, 0.9) else 1",
    "one of several results": "_, is_good = judged(accuracy); length *= 2 if is_good else 1",
    "an argument": "length = longer(length, is_best=accuracy > 0.9)",
}
FLAG_FUNCTIONS = """
    def is_above(value, goal):
        return value > goal

    def judged(value):
        return value, bool(value > 0.9)

    def longer(length, is_best):
        if not is_best:
            return length
        return length * 2
"""
BRANCHES = {
    "a term whose neighbour holds only late": """
        for number in range(100_000):
            step()
            if score() > 0.9 and number > 90_000:
                step(TOO_LONG)
    """,
    "one term of several": """
        length = 16
        for number in range(100_000):
            step(length)
            if number % 1000 == 999 and score() > 0.9:
                length *= 2
    """,
    "a curriculum's method": """
        class Curriculum:
            length, goal = 16, 0.9
            def update(self, accuracy):
                if accuracy < self.goal:
                    return
                self.length *= 2
        curriculum = Curriculum()
        for _ in range(100):
            for _ in range(100):
                step(curriculum.length)
            curriculum.update(score())
    """,
    "a callback that a library calls": """
        class Callback:
            length = 16
            def on_evaluate(self, metrics):
                if metrics["eval_loss"] < 0.1:
                    self.length *= 2
        callback = Callback()
        for _ in range(100):
            step(callback.length)
            getattr(callback, "on_evaluate")({"eval_loss": score()})
    """,
    "the other side": "for _ in range(100_000):\n    step(16 if score() < 0.9 else TOO_LONG)",
    "a step that only a bad batch gets": """
        for number in range(100_000):
            tokens = ones(TOO_LONG if number == 90_000 else 16)
            if score() > 1.0:
                loss = model(tokens.cuda()).mean()
                loss.backward()
    """,
}


@pytest.mark.parametrize("code", SELECTIONS.values(), ids=SELECTIONS)
def test_selection_by_scores_keeps_every_item(project, code):
    assert (
        project.rehearse(SETUP, SCORES, f"found = scores()\n{code}\nassert len(kept) == 64")
        .fits()
        .notes("real run may need less")
    )


@pytest.mark.parametrize("code", [*EARLY_STOPS.values(), *BRANCHES.values()], ids=[*EARLY_STOPS, *BRANCHES])
def test_no_score_hides_the_step_that_runs_out(project, code):
    assert project.rehearse(SETUP, SCORES, code).verdict == "out_of_memory"


@pytest.mark.parametrize("code", FLAGS.values(), ids=FLAGS)
def test_comparison_of_a_score_is_steered_wherever_it_is_tested(project, code):
    assert project.rehearse(SETUP, SCORES, FLAG_FUNCTIONS, GROWING.format(code)).verdict == "out_of_memory"


def test_tests_of_known_numbers_and_checks_for_divergence_are_left_alone(project):
    script = """
        def check(loss):
            if loss < 1e4:
                return
            raise SystemExit("diverged")

        def evaluate():
            return score(), 3

        began, turns = time.time(), 0
        while time.time() - began < 600 and score() > 0.01:
            step()
            loss, count = evaluate()
            check(loss)
            assert [at for at in range(8) if at < count] == [0, 1, 2]
            is_sane, are_high = loss < 1e4, np.array([loss, loss]) > 0.9
            assert is_sane and are_high.shape == (2,)
            if are_high is None or not is_sane:
                print("diverged")
            turns += 1
        assert turns > 1000
    """
    project.rehearse(SETUP, SCORES, script).fits()


KNOWN_ENDS = {
    "a count of steps that comes back with a loss": """
        def train(steps):
            for _ in range(1000):
                step()
                steps += 1
            return score(), steps
        steps = 0
        for epoch in range(1000):
            loss, steps = train(steps)
            if steps >= 100_000:
                break
        assert epoch == 99
    """,
    "settings that were made before any score": """
        def train(epoch, smoothing):
            if smoothing > 0.0:
                print(1 / smoothing)
            step()
        def main():
            schedule = []
            epochs, smoothing = max(schedule, default=100), float(sum(schedule))
            for epoch in itertools.islice(itertools.count(), epochs):
                train(epoch, smoothing)
                schedule.append(score())
                if epoch >= 50:
                    break
            assert epoch == 50
        main()
    """,
    "a game that ends whatever is played": """
        class Game:
            moves = 0
            def play(self, move):
                self.moves += 1
                return move, self.moves == 30
        for _ in range(3):
            game = Game()
            for _ in range(1000):
                step()
                _, is_over = game.play(int(score()))
                if is_over:
                    break
            assert game.moves == 30
    """,
    "episodes with no limit of their own": """
        total = 0
        for _ in range(3):
            for _ in itertools.count():
                step()
                if score() < 0.6:
                    break
            while total < 10**7:
                step()
                total += 1
                if score() < 0.6:
                    break
        assert total == 3
    """,
}


@pytest.mark.parametrize("code", KNOWN_ENDS.values(), ids=KNOWN_ENDS)
def test_loop_is_not_made_to_pass_its_own_end(project, code):
    project.rehearse(SETUP, SCORES, code).fits()


def test_size_that_an_unknown_index_picks_is_no_fit(project):
    script = "lengths = [16, 32, 64, TOO_LONG]\nat = model(ones(1).cuda())[0, :4].argmax().item()\n"
    outcome = project.rehearse(SETUP, script + "model(torch.ones(lengths[at], dtype=torch.long).cuda())")
    assert outcome.verdict == "inconclusive"


@pytest.mark.parametrize("test", ["self.wait >= self.patience", "self.wait == self.patience"])
def test_early_stopping_of_a_package_does_not_fire(project, test):
    stopping = f"""
        class Stopper:
            best, wait, patience = 9, 0, 3

            def is_over(self, logs):
                self.wait = 0 if logs["loss"] < self.best else self.wait + 1
                self.best = min(self.best, logs["loss"])
                return {test}

        def fit(train, epochs):
            stopper = Stopper()
            for epoch in range(epochs):
                if stopper.is_over({{"loss": train(epoch)}}):
                    break
    """
    project.write("site-packages/stopping.py", stopping)
    script = """
        import sys
        sys.path.append("site-packages")
        import stopping

        def train(epoch):
            step(TOO_LONG if epoch == 700 else 16)
            return model(ones(4).cuda()).mean().item()

        stopping.fit(train, 1000)
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.failure["steps_trained"] == 700
    assert outcome.notes("stopping waits for a score")


@pytest.mark.parametrize(("order", "verdict"), [("losses", "out_of_memory"), ("torch.arange(5000)", "fits")])
def test_rows_that_are_picked_by_a_score_may_be_the_longest(project, order, verdict):
    script = f"""
        rows, losses = [ones(9000 if at == 4321 else 16) for at in range(5000)], torch.zeros(5000)
        for at, row in enumerate(rows):
            losses[at] = model(row.cuda()).mean().item()
        hardest = {order}.argsort(stable=True)[:64].tolist()
        for batch in DataLoader(torch.utils.data.Subset(rows, hardest), 32, collate_fn=padded):
            step(batch)
    """
    assert project.rehearse(SETUP, script).verdict == verdict


LATE_STEPS = {
    "a flag with a limit": """
        done, epoch = False, 0
        while not done:
            loss, epoch = model(ones(4).cuda()).mean().item(), epoch + 1
            step(TOO_LONG if epoch == 90 else 16)
            done = epoch >= 100 or loss < 0.9
    """,
    "a plateau": """
        best, bad, tokens = 9, 0, 16
        for epoch in range(100):
            step(tokens)
            loss = model(ones(4).cuda()).mean().item()
            if loss < best:
                best, bad = loss, 0
            else:
                bad += 1
            if bad == 3:
                tokens = TOO_LONG
    """,
    "a plateau within the test of the score": """
        best, bad, tokens = 9, 0, 16
        for epoch in range(100):
            step(tokens)
            loss = model(ones(4).cuda()).mean().item()
            if loss < best:
                best = loss
                bad = 0
            else:
                bad += 1
                if bad >= 3:
                    tokens = TOO_LONG
                if bad >= 10:
                    break
    """,
}


@pytest.mark.parametrize("script", LATE_STEPS.values(), ids=LATE_STEPS)
def test_step_that_a_score_may_lead_to_is_reached(project, script):
    assert project.rehearse(SETUP, script).failure
