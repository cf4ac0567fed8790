package launch

import (
	"fmt"
	"strconv"
	"strings"
)

// A launcher names the variables that it sets. Of several, the first one set counts.
type launcher struct {
	name, rank                      string
	localRank, worldSize, localSize []string
}

// launchers is in order of precedence.
var launchers = []launcher{
	{"torchrun", "RANK", []string{"LOCAL_RANK"}, []string{"WORLD_SIZE"}, []string{"LOCAL_WORLD_SIZE"}},
	mpiLauncher("openmpi", "OMPI_COMM_WORLD_"),
	mpiLauncher("mvapich", "MV2_COMM_WORLD_"),
	{"pals", "PALS_RANKID", []string{"PALS_LOCAL_RANKID"}, nil, []string{"PALS_LOCAL_SIZE"}},
	{"flux", "FLUX_TASK_RANK", []string{"FLUX_TASK_LOCAL_ID"}, []string{"FLUX_JOB_SIZE"}, nil},
	{"pmi", "PMI_RANK", []string{"MPI_LOCALRANKID", "PMI_LOCAL_RANK"}, []string{"PMI_SIZE"}, []string{"MPI_LOCALNRANKS"}},
	{"slurm", slurmRank, []string{"SLURM_LOCALID"}, []string{slurmTasks}, nil}, // see slurmLocalSize
	{"pmix", "PMIX_RANK", nil, nil, nil},
}

// jobVariables leaves out MASTER_ADDR, which nodes may spell differently.
var jobVariables = map[string][]string{
	"torchrun": {"TORCHELASTIC_RUN_ID", "MASTER_PORT"},
	"openmpi":  {"PMIX_NAMESPACE"},
	"pals":     {"PALS_APID"},
	"flux":     {"FLUX_JOB_ID"},
	"slurm":    {"SLURM_JOB_ID", "SLURM_STEP_ID"},
	"pmix":     {"PMIX_NAMESPACE"},
}

// job never looks at an outer launcher, which may differ from node to node.
func (l launcher) job(env environment) string {
	var parts []string
	for _, name := range jobVariables[l.name] {
		if text := env.get(name); text != "" {
			parts = append(parts, text)
		}
	}
	return strings.Join(parts, ".")
}

func mpiLauncher(name, prefix string) launcher {
	return launcher{name, prefix + "RANK", []string{prefix + "LOCAL_RANK"}, []string{prefix + "SIZE"}, []string{prefix + "LOCAL_SIZE"}}
}

// activeLaunchers returns those that started this process or an ancestor.
func activeLaunchers(env environment) []launcher {
	var active []launcher
	for _, l := range launchers {
		if env.get(l.rank) != "" && (l.rank != slurmRank || !inBatchScript(env)) {
			active = append(active, l)
		}
	}
	return active
}

func (l launcher) read(env environment) (p place, err error) {
	if p.rank, err = env.number(0, l.rank); err != nil {
		return p, err
	}
	if p.localRank, err = env.number(0, l.localRank...); err != nil {
		return p, err
	}
	if p.worldSize, err = env.number(1, l.worldSize...); err != nil {
		return p, err
	}
	if l.rank == slurmRank {
		p.localSize, err = slurmLocalSize(env, p)
	} else {
		p.localSize, err = env.number(1, l.localSize...)
	}
	return p, err
}

// A field is a number and the variable that gave it. The zero field is unknown.
type field struct {
	source string
	value  int
}

func (f field) known() bool    { return f.source != "" }
func (f field) String() string { return fmt.Sprintf("%s=%d", f.source, f.value) }

func (f field) orUnknown() int {
	if !f.known() {
		return Unknown
	}
	return f.value
}

type environment func(name string) string

func (env environment) get(name string) string { return strings.TrimSpace(env(name)) }

// number reads the first of the variables that is set.
func (env environment) number(least int, names ...string) (field, error) {
	for _, name := range names {
		text := env.get(name)
		if text == "" {
			continue
		}
		n, ok := parseCount(text, least)
		if !ok {
			return field{}, fmt.Errorf("%s=%q: want a whole number, %d or more", name, text, least)
		}
		return field{name, n}, nil
	}
	return field{}, nil
}

// parseCount keeps to 31 bits, as MPI does, so that products cannot overflow.
func parseCount(text string, least int) (int, bool) {
	n, err := strconv.ParseUint(text, 10, 31)
	return int(n), err == nil && int(n) >= least
}
