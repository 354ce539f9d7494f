"""Launches the kernel that sums each key's weights, after forward's if no `lse` is given."""

from dataclasses import replace

from framework.base.view import View
from framework.kernels.cpu.attention import schedule
from framework.kernels.cpu.attention.job import hook_table, launch, optional_fields, shapes_of
from framework.kernels.cpu.attention.launch import forward
from framework.kernels.cpu.host.launch import thread_count
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder


def run(program: Builder, problem: Problem, sums: View) -> None:
    if problem.lse is None:
        forward(program, problem)
    for shapes, narrow in schedule.by_kernel(shapes_of(problem)):
        scheduled = schedule.key_weights(shapes, narrow, thread_count(program, shapes.work))
        fields = optional_fields(program, problem, scheduled.tiling, narrow)
        if problem.hook is not None:
            fields["hook"] = hook_table(program, problem, problem.hook)
        summing = replace(problem, out=sums)
        launch(program, "key_weights", summing, scheduled, fields, scheduled.tasks, shapes.work)
