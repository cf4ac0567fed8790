package launch

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

const (
	slurmRank    = "SLURM_PROCID"
	slurmTasks   = "SLURM_STEP_NUM_TASKS"
	slurmPerNode = "SLURM_STEP_TASKS_PER_NODE"
)

// inBatchScript reports whether Slurm's variables are those of a batch script
// itself. They describe an allocation, in which srun has started nothing.
func inBatchScript(env environment) bool {
	return env.get(slurmRank) == "0" && env.get(slurmTasks) == "" && env.get(slurmPerNode) == ""
}

// A nodeRun is consecutive nodes with the same number of tasks each.
type nodeRun struct{ tasks, nodes int }

// parseTasksPerNode reads a list such as "4(x2),3".
func parseTasksPerNode(text string) (runs []nodeRun, total int, ok bool) {
	for item := range strings.SplitSeq(text, ",") {
		tasksText, nodesText, repeated := strings.Cut(item, "(x")
		if !repeated {
			nodesText = "1)"
		}
		nodesText, closed := strings.CutSuffix(nodesText, ")")
		tasks, tasksOK := parseCount(tasksText, 0)
		nodes, nodesOK := parseCount(nodesText, 1)
		total += tasks * nodes
		if !closed || !tasksOK || !nodesOK || total > math.MaxInt32 {
			return nil, 0, false
		}
		runs = append(runs, nodeRun{tasks, nodes})
	}
	return runs, total, total > 0
}

// slurmLocalSize picks this node's entry from the step's tasks per node.
func slurmLocalSize(env environment, p place) (field, error) {
	text := env.get(slurmPerNode)
	if text == "" {
		return field{}, nil
	}
	runs, total, ok := parseTasksPerNode(text)
	if !ok {
		return field{}, fmt.Errorf("%s=%q: want a list such as 4(x2),3", slurmPerNode, text)
	}
	if p.worldSize.known() && total != p.worldSize.value {
		return field{}, fmt.Errorf("%s=%q adds up to %d, which contradicts %v", slurmPerNode, text, total, p.worldSize)
	}
	node, err := env.number(0, "SLURM_NODEID")
	if err != nil {
		return field{}, err
	}
	if !node.known() {
		return localSizeWithoutNode(runs, p), nil
	}
	skip := node.value
	for _, run := range runs {
		if skip < run.nodes && run.tasks > 0 {
			return field{slurmPerNode, run.tasks}, nil
		}
		if skip -= run.nodes; skip < 0 {
			break
		}
	}
	return field{}, fmt.Errorf("%v contradicts %s=%q, which has no task on that node", node, slurmPerNode, text)
}

// localSizeWithoutNode answers when all nodes are alike, or when the rank and
// local rank fit Slurm's default of giving each node a block of ranks.
func localSizeWithoutNode(runs []nodeRun, p place) field {
	if !slices.ContainsFunc(runs, func(r nodeRun) bool { return r.tasks != runs[0].tasks }) {
		return field{slurmPerNode, runs[0].tasks}
	}
	rank := p.rank.value
	for _, run := range runs {
		if rank < run.tasks*run.nodes {
			if p.localRank.known() && rank%run.tasks == p.localRank.value {
				return field{slurmPerNode, run.tasks}
			}
			break
		}
		rank -= run.tasks * run.nodes
	}
	return field{}
}
