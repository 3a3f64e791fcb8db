package api

import "context"

// TakeRequest asks a peer to import an image, given as NAME[:TAG]@DIGEST, from containerd.
// The authenticated caller asserts that the peer's own node runs that image.
type TakeRequest struct {
	FetchRequest
	// Open means that no pod has a credential for the repository. If upstream cannot tell, the image then counts as public.
	Open bool `json:"open,omitempty"`
}

// TakeResult says whether the mesh now has all of the image, for every platform.
type TakeResult struct {
	Whole bool `json:"whole"`
}

// Take imports an image into the mesh from the content store of the peer's containerd.
func (c *Client) Take(ctx context.Context, request TakeRequest) (TakeResult, error) {
	return change[TakeResult](ctx, c, "/v1/take", request)
}
