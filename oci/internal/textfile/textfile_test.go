package textfile

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDecode(t *testing.T) {
	for _, raw := range []string{"é", "\ufeffé", "\xff\xfe\xe9\x00", "\xfe\xff\x00\xe9"} {
		assert.Equal(t, "é", string(Decode([]byte(raw))), "%q", raw)
	}
}

func TestReadRejectsDirectoriesAndLargeFiles(t *testing.T) {
	dir := t.TempDir()
	_, err := Read(dir)
	assert.ErrorContains(t, err, "not a regular file")

	path := filepath.Join(dir, "large")
	require.NoError(t, os.WriteFile(path, make([]byte, MaxSize+1), 0o600))
	_, err = Read(path)
	assert.ErrorContains(t, err, "the limit is")
}
