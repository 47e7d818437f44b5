"""Plain functions, which run on Triton's instance threads."""

from .._native import Job, current_jobs, run_batch, split_into_groups
from .executor import FunctionExecutor


class BatchExecutor(FunctionExecutor):
    def execute(self, jobs: list[Job]) -> None:
        for group in split_into_groups(jobs):
            self._run(group)

    def _run(self, jobs: list[Job]) -> None:
        if not (jobs := self.runnable(jobs)):
            return
        token = current_jobs.set(jobs)
        try:
            return run_batch(self.function, jobs)
        except BaseException as error:
            retries = self.retries(jobs, error)
        finally:
            current_jobs.reset(token)
        for part in retries:
            self._run(part)
