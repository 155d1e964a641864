"""An estimator whose scores a test chooses."""

from support.estimators import Plain


class Scripted(Plain):
    """Its error is what the setting `errors` gives for the seed: early on, and at the end."""

    class Settings(Plain.Settings):
        errors: str = ""
        best_metric: str = "error"
        best_mode: str = "min"
        max_steps: int = 8
        validate_ep: int = 0

    def valid_step(self, batch):
        early, late = self.ctx.errors.split()[self.ctx.random_seed].split("/")
        return {"error": float(late if self.progress.step == 8 else early)}
