"""Live tasks: the responses for operators, and the queries that one worker sends to another."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from haltwire.schemas.matchers import Matchers
from haltwire.schemas.records import Record

type TaskSort = Literal["cost", "steps", "age"]
type TaskState = Literal["running", "waiting", "stalled", "halted", "ended"]
type LabelValues = dict[str, list[str]]
"""Some known values of each label."""

TASK_SORTS = ("cost", "steps", "age")
TASK_PAGE_SIZE = 50
MAX_TASK_LIMIT = 1000


class TaskSummary(Record):
    task_id: str
    root_id: str
    state: TaskState
    """`halted` means that a halt is active for the task, which has not reported its end."""
    labels: dict[str, str]
    cost_usd: float
    """For a root task, this includes its sub-tasks."""
    steps: int
    started_at: AwareDatetime
    last_activity_at: AwareDatetime
    last_action: str | None
    ended_at: AwareDatetime | None = None
    outcome: str | None = None


class TaskStep(Record):
    number: int
    time: AwareDatetime
    action: str
    target: str | None


class TaskWait(Record):
    task_id: str
    reason: str
    started_at: AwareDatetime
    deadline: AwareDatetime


class LiveTask(TaskSummary):
    """The state of one task, from the worker that owns its partition."""

    model: str | None
    input_tokens: int
    output_tokens: int
    is_cost_estimated: bool
    """Whether some of the cost is at the fallback price."""
    run: int
    """1 for the first run of this id."""
    all_runs_cost_usd: float
    """The cost of this run and the earlier ones."""
    recent_steps: list[TaskStep]
    waits: list[TaskWait]
    """The task's own wait and, for a root task, those of its sub-tasks."""
    sub_tasks: list[TaskSummary]
    """Running ones first, and then by descending cost."""
    sub_task_count: int


class MissingPartitions(Record):
    partitions: list[int]
    reason: str


class TaskList(Record):
    tasks: list[TaskSummary]
    count: int
    """The total number of matching tasks in the partitions that answered."""
    missing: list[MissingPartitions] = []
    suggestion: str | None = None
    """If no task matches, similar matchers of which each matches a known task."""


class TaskListQuery(Record):
    kind: Literal["list"] = "list"
    matchers: Matchers = Field([], max_length=50)
    sort: TaskSort = "cost"
    limit: int = Field(TASK_PAGE_SIZE, ge=1, le=MAX_TASK_LIMIT)
    ended_since: float | None = None
    """Also include the tasks that ended after this time: a halt may have ended them before they are counted."""


class TaskLookupQuery(Record):
    kind: Literal["lookup"] = "lookup"
    task_id: str


class PeerRequest(Record):
    partitions: list[int]
    query: Annotated[TaskListQuery | TaskLookupQuery, Field(discriminator="kind")]


class PeerResponse(Record):
    partitions: list[int]
    """The requested partitions that the worker serves."""
    tasks: list[TaskSummary] = []
    count: int = 0
    label_values: LabelValues = {}
    """If no task matches, the labels that are closest to the matchers."""
    task: LiveTask | None = None
