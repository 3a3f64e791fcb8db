package capability

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestBitsKeepTheirPositions(t *testing.T) {
	assert.EqualValues(t, 0b01, AbsenceRecords)
	assert.EqualValues(t, 0b10, ExactReplicas)
	assert.EqualValues(t, 0b11, All)
}
